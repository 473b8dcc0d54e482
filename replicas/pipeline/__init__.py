"""The loop that each stage runs, and the ring that joins the stages."""
