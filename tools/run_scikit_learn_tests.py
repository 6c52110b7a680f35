"""Run scikit-learn's own tests of `GaussianMixture` against ours: `python tools/run_scikit_learn_tests.py`."""

import sys

import pytest
import sklearn.mixture

import moejax

sklearn.mixture.GaussianMixture = moejax.GaussianMixture
module = "sklearn.mixture.tests.test_gaussian_mixture"
sys.exit(pytest.main(["--pyargs", module, "-q", "-o", "addopts=", "--tb=line", "-rf", "-W", "ignore", *sys.argv[1:]]))
