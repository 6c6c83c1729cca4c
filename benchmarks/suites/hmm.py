"""HMM smoothing, decoding and scoring, through arrays."""

import itertools

import numpy as np

import undertow as ut
from benchmarks.harness import Case, assert_close
from benchmarks.hmm_rivals import EMISSIONS, dynamax_job, ragged, random_hmm, stacked, to_hmmlearn

TABLE = "HMM smooth, decode and score"


def verb_cases(
    table, row, label, model, sequences, verbs=("smooth", "decode", "score"), against=("hmmlearn", "dynamax")
):
    data = sequences[0] if len(sequences) == 1 else ut.Sequences(sequences)  # each side has them joined already
    rival, (values, lengths) = to_hmmlearn(model), stacked(sequences)
    jobs = {
        "smooth": (lambda: model.smooth(data).probs, lambda: rival.predict_proba(values, lengths)),
        "decode": (lambda: model.decode(data), lambda: rival.decode(values, lengths)),
        "filter": (lambda: model.filter(data).probs, None),
        "score": (lambda: model.log_likelihood(data), lambda: rival.score(values, lengths)),
    }
    for verb in verbs:
        jitted, rows = dynamax_job(model, sequences, verb)

        def check(ours, name, theirs, verb=verb, rows=rows):
            if verb != "decode":
                # dynamax puts a floor of 1e-15 under its beliefs, which shows in the eighth decimal.
                assert_close(ours, *((rows(theirs), 1e-5) if name == "dynamax" else (theirs,)))
                return
            # Paths may tie, and padding lets dynamax's last few states differ.
            path = rows(theirs) if name == "dynamax" else theirs[1]
            assert (ours.states == path).mean() > (0.99 if name == "hmmlearn" else 0.9)
            if name == "hmmlearn":
                assert_close(ours.log_probability, theirs[0])

        rivals = {"hmmlearn": jobs[verb][1], "dynamax": jitted}
        rivals = {name: job for name, job in rivals.items() if job and name in against}
        yield Case(table, row, f"{verb}{label}", jobs[verb][0], rivals, check)


def cases():
    for states, emission in itertools.product((2, 5, 16, 37, 64, 256), EMISSIONS):
        rng = np.random.default_rng(states)
        model = random_hmm(states, emission, rng)
        values = model.sample(100_000 if states < 64 else 20_000, rng=rng)["observation"]
        for label, sequences in ((", long", [values]), (", ragged", ragged(values, rng))):
            yield from verb_cases(TABLE, f"{states} states, {emission}", label, model, sequences)
