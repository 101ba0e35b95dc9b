"""The model that trains, its adapters, and the files that hold them."""
