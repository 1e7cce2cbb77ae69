from training.launch import either_keras  # noqa: F401
