"""The arrays of a sweep's current block, by name. The sweep's record says where each is (see `layout`).

A block is `steps` consecutive rows in each of `width` lanes, in columns `step * width + lane`. Passing the one
record around, and making each view where it is used, keeps the kernels quick to compile.
"""

from undertow.algorithms.discrete.kernels.layout import PIECE_SIZE
from undertow.compiled.memory import accessor

ANY_LENGTH = 2**40  # of an array that comes by address

# beliefs[step] is the belief before that step's row, and beliefs[step + 1] the belief after it.
beliefs_of = accessor(float, "work", "beliefs", "belief_rows", "states", "width")
evidence_of = accessor(float, "work", "evidence", "evidence_rows", "columns")  # the likelihoods of each row's data
offset_of = accessor(float, "work", "offset", "columns")  # the log of a factor taken out of those
scale_of = accessor(float, "work", "scale", "columns")  # the likelihood of each row, given the rows before it
owned_of = accessor(float, "work", "owned", "columns")  # the row's weight if its lane answers for it, else zero
answers_of = accessor(float, "work", "answers", "answer_rows", "columns")  # posteriors
paths_of = accessor(int, "work", "answers", "answer_rows", "columns")  # or, in their place, the states of a path
future_of = accessor(float, "work", "future", "states", "width")  # the backward message
# A path has no use for those two, so their room serves it.
chosen_of = future_of  # each lane's state on the row after the current one
uniforms_of = owned_of  # each lane's random number
spare_of = accessor(float, "work", "spare", "spare_rows", "columns")  # room for any stage to use
spare_integers_of = accessor(int, "work", "spare", "spare_rows", "columns")

group_of = accessor(int, "order", "group", "group_size")  # the number of the piece in each lane
lanes_of = accessor(int, "work", "lanes", "width", PIECE_SIZE)  # and the piece itself
ends_of = accessor(int, "work", "ends", "width")  # the step of each lane's last row
totals_of = accessor(float, "work", "totals", 16)  # each lane's log-likelihood, or 16 parts of one lane's

memory_of = accessor(float, "work", 0, "belief")  # the program's tables
code_of = accessor(int, "code", 0, ANY_LENGTH)
sources_of = accessor(int, "sources", 0, ANY_LENGTH)  # the addresses of the data and of the results
