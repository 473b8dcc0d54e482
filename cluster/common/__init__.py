"""Small pieces that every part of the cluster uses: API errors, logs, periodic tasks."""
