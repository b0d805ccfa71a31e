"""The network and the training that QM9 and VarMisuse share."""
