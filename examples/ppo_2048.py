"""Trains a player of the game 2048 with roboshard's PPO, to show masked actions and a model of your own.

Run it with: python examples/ppo_2048.py [STEPS]

A board is 16 numbers, row by row. Each is a tile's exponent (3 for the tile 8), or 0 for an empty cell.
"""

import sys
from functools import cache

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from roboshard.train.rl import PPOTrainer

SETTINGS = {
    "rollout_steps": 64,
    "minibatch": 256,
    "lr": 1e-3,
    "lr_schedule": "linear",
    "lam": 0.8,
    "reward_scale": 0.005,
}
STEPS = 300_000
CELLS = np.arange(16).reshape(4, 4)
# For the moves left, up, right and down: the cells of the four lines, each starting at the edge that tiles slide to.
LINES_BY_MOVE = [np.rot90(CELLS, turns) for turns in range(4)]
EXPONENT_CLASSES = 12  # the model tells apart an empty cell and the tiles from 2 to 2048
NEIGHBOUR_PAIRS = 24


@cache
def slide(line):
    """Slide a tuple of four exponents towards its start. Return the new tuple, and the points that its merges score."""
    tiles = [tile for tile in line if tile]
    moved = []
    points = 0
    while tiles:
        tile = tiles.pop(0)
        if tiles and tiles[0] == tile:
            tile = tiles.pop(0) + 1
            points += 2**tile
        moved.append(tile)
    empty_cells = [0] * (4 - len(moved))
    return tuple(moved + empty_cells), points


class Game2048(gymnasium.Env):
    """The game. A move that changes nothing is illegal, and `info["action_mask"]` is true for the legal moves."""

    observation_space = spaces.Box(0, 17, (16,), np.int64)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._board = np.zeros(16, np.int64)
        self._add_tile()
        self._add_tile()
        self._try_all_moves()
        return self._board.copy(), self._info()

    def step(self, action):
        if not self._is_legal[action]:
            raise ValueError(f"Move {action} is illegal here.")
        new_lines, points = self._outcomes[action]
        self._board[LINES_BY_MOVE[action]] = new_lines
        self._add_tile()
        self._try_all_moves()
        is_over = not self._is_legal.any()
        return self._board.copy(), float(points), is_over, False, self._info()

    def _add_tile(self):
        """Put a 2, or one time in ten a 4, on a random empty cell."""
        exponent = 2 if self.np_random.random() < 0.1 else 1
        empty_cells = np.flatnonzero(self._board == 0)
        cell = empty_cells[self.np_random.integers(len(empty_cells))]
        self._board[cell] = exponent

    def _try_all_moves(self):
        """Work out the lines and the points that each move would give, and so which moves are legal."""
        self._outcomes = []
        self._is_legal = np.zeros(4, bool)
        for move, cells in enumerate(LINES_BY_MOVE):
            old_lines = [tuple(line) for line in self._board[cells].tolist()]
            new_lines, points_by_line = zip(*map(slide, old_lines), strict=True)
            self._outcomes.append((new_lines, sum(points_by_line)))
            self._is_legal[move] = list(new_lines) != old_lines

    def _info(self):
        return {"action_mask": self._is_legal, "largest_tile": 2 ** int(self._board.max())}


class Player(nn.Module):
    """The policy and value network. It sees each tile, and which neighbours are equal, since those can merge."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs = 16 * EXPONENT_CLASSES + 16 + NEIGHBOUR_PAIRS
        self.trunk = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
        self.moves = nn.Linear(128, action_space.n)
        self.value = nn.Linear(128, 1)

    def forward(self, boards):
        """Take boards (B, 16), and return the moves' logits (B, 4) and the values (B, 1)."""
        one_hot = nn.functional.one_hot(boards.clamp(max=EXPONENT_CLASSES - 1), EXPONENT_CLASSES)
        grid = boards.view(-1, 4, 4)
        merges_vertically = can_merge(grid[:, 1:, :], grid[:, :-1, :])
        merges_horizontally = can_merge(grid[:, :, 1:], grid[:, :, :-1])
        inputs = [one_hot, boards / 8, merges_vertically, merges_horizontally]
        features = self.trunk(torch.cat([part.flatten(1).float() for part in inputs], dim=1))
        return self.moves(features), self.value(features)


def can_merge(tiles, neighbours):
    return (tiles == neighbours) & (tiles > 0)


gymnasium.register("Game2048-v0", Game2048, max_episode_steps=20_000, disable_env_checker=True)


def play(choose_move, games=200):
    """Play with `choose_move(board, action_mask)`. Return the mean score, and the largest tile of any game."""
    env = Game2048()
    total_score = 0
    largest_tile = 0
    for game in range(games):
        board, info = env.reset(seed=1_000_000 + game)  # far from the seeds of training
        is_over = False
        while not is_over:
            move = choose_move(board, info["action_mask"])
            board, points, is_over, _, info = env.step(move)
            total_score += points
        largest_tile = max(largest_tile, info["largest_tile"])
    return total_score / games, largest_tile


RANDOM = np.random.default_rng(0)


def random_move(board, action_mask):
    return RANDOM.choice(np.flatnonzero(action_mask))


def make_trainer(seed=0):
    torch.manual_seed(seed)
    envs = gymnasium.make_vec("Game2048-v0", 32)
    player = Player(envs.single_observation_space, envs.single_action_space)
    return PPOTrainer(envs, player, seed=seed, **SETTINGS)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else STEPS
    trainer = make_trainer()
    for rollout, report in enumerate(trainer.rollouts(steps), start=1):
        if rollout % 15 == 0:
            print(
                f"step {report['step']:>7}  score {report['episode_return']:5.0f}  "
                f"largest tile {report['info/largest_tile_best']:.0f}"
            )
    for name, choose_move in (("random", random_move), ("trained", trainer.agent)):
        mean_score, largest_tile = play(choose_move)
        print(f"{name}: mean score {mean_score:.0f}, largest tile {largest_tile}")
