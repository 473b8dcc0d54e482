"""What `lorafleet serve` owns on its machine: locks, a port, a private Ray and Redis."""
