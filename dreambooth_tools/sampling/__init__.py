"""Drawing pictures, and scoring them."""
