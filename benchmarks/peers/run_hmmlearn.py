"""hmmlearn's forward pass. It uses one core, so it is given only half of the sequences."""

import numpy as np
from hmm_task import load, report
from hmmlearn.hmm import GaussianHMM

y, transitions, means, variance = load()
half = len(y) // 2
y = y[: 1 if len(means) > 1000 else half]  # a large model is scaled up from one sequence
model = GaussianHMM(len(means), covariance_type="diag", implementation="scaling")
model.startprob_, model.transmat_ = np.full(len(means), 1 / len(means)), transitions
model.means_, model.covars_ = means[:, None], np.full((len(means), 1), variance)
report([lambda: model.score(y.reshape(-1, 1), [y.shape[1]] * len(y)) / y.size], half / len(y))
