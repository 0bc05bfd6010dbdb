"""Text to scores: reward models, classifiers and functions."""

from plumbing.rewards.classifiers import Classifier
from plumbing.rewards.loading import check, code_version, has_model, load_beside, name_all, with_model
from plumbing.rewards.reading import Input
from plumbing.rewards.results import FunctionResult, Scores, logged_means, mean_of_each_reward
from plumbing.rewards.reward import Reward
from plumbing.rewards.scoring import add_scores, call_functions, score_episodes, share_of_this_rank, warn_of_unscored
