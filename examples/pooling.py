"""Classify randomly shifted waveforms from the codes of fixed generators, with and without pooling over shifts.

Run ``python examples/pooling.py``; it writes pooling.png to the current directory.
"""

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import circlet


def main() -> None:
    rng = np.random.default_rng(0)
    waveforms = rng.normal(size=(2, 32))
    labels = rng.integers(2, size=300)
    X = np.array([rng.choice([-1, 1]) * np.roll(waveforms[label], rng.integers(32)) for label in labels])
    X += 0.7 * rng.normal(size=X.shape)

    accuracies = {}
    for pooling in (None, "max"):
        dictionary = circlet.PhaseInvariantDictionary(generators=waveforms, learn=False, n_nonzero=4, pooling=pooling)
        accuracies[pooling] = cross_val_score(make_pipeline(dictionary, LogisticRegression()), X, labels).mean()
    features = dictionary.fit_transform(X)

    figure = Figure((5.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(features[:, 0], features[:, 1], c=[f"C{label}" for label in labels])
    title = f"accuracy: {accuracies[None]:.0%} on codes, {accuracies['max']:.0%} pooled"
    axes.set(title=title, xlabel="largest amplitude of generator 0", ylabel="largest amplitude of generator 1")
    figure.savefig("pooling.png")


if __name__ == "__main__":
    main()
