"""What routes share: authentication, reading bodies, logging and cancellation."""
