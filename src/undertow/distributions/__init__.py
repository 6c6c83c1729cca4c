"""What a node's value looks like given its parents' states. HMM and DBN share these."""
