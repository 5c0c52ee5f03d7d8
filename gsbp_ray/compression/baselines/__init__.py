"""The methods that `gsbp` is compared with, one to a file, and the codes that they share."""
