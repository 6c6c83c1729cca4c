"""Hidden semi-Markov models: an HMM whose stays have lengths with a law of their own."""
