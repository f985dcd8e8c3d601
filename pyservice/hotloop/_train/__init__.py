"""What `hotloop train` does. Its modules import Gymnasium, so the command line loads them late."""
