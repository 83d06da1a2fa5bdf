"""The contract of every framework, here with this folder's `framework` and `model`."""

from tests.frameworks.test_every_framework import *  # noqa: F403
from tests.frameworks.test_signs import *  # noqa: F403
