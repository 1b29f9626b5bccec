"""Training by imitation, behind `roboshard.fit` and `roboshard train`.

`plan.py` resolves the user's settings (`config.py`, `loader_options.py`), and `trainer.py` has the training loop. That
loop takes its batches from `data.py`, its optimizer steps from `learner.py`, and its validations from `validation.py`.
"""
