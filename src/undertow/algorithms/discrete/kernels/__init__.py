"""The arithmetic of discrete inference. These take arrays and know nothing of models.

hmm_forward_backward, hmm_viterbi, hmm_e_step     the recursions for one hidden chain: start here
tree_forward_backward, tree_backtrack             the same for any network, on a junction tree
particles, simulate                               the particle filter, and simulation
sweep, blocks                                     the loop that feeds data to those, a block of rows at a time
cursor, layout, semiring                          their arrays, their records and their arithmetic
"""
