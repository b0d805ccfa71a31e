"""Graph classification on TU data sets, under the protocol of Errica et al. (ICLR 2020)."""
