"""What the gateway and the coordinator share as daemons."""
