"""What every other package needs: messages, errors, files, seeds, devices, and the patches of other libraries."""
