"""Pure array functions that the build, the loaders and a robot's Preprocessor share, so that all three agree.

They cut windows of steps, resize pictures and depth maps, normalize vectors and compute returns. They need only NumPy
and Pillow, because they also run on the robot.
"""
