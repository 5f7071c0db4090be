"""What the two databases share."""
