"""The reference runs that `kqat train --recipe NAME` starts.

A recipe is a set of flags, as a user would type them. Flags on the command line override it.
"""

RECIPES = {
    "resnet50-cifar10": """
        --model resnet50 --dataset cifar10 --image-size 224
        --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225
        --batch-size 128 --seed 1 --float-epochs 0 --epochs 1
        --optimizer sgd --learning-rate 0.005 --schedule cosine
        --weight-decay 1e-4 --label-smoothing 0.1
        --keep-checkpoints 50 --log-interval 0""",
    "lenet-mixed": """
        --model lenet-prelu --dataset mnist --image-size 28
        --precision mixed_float16 --loss-scale 500
        --batch-size 32 --float-epochs 1 --float-learning-rate 1e-3 --steps 30
        --optimizer adam --learning-rate 1e-3 --schedule constant
        --eval-examples 3200 --free-batch""",
    "resnet50-parallel": """
        --model resnet50 --dataset cifar10 --image-size 224
        --mean 0.4465 0.4822 0.4914 --std 0.2010 0.1994 0.2023 --crop-padding 4 --flip
        --batch-size 4 --seed 1 --float-epochs 0 --epochs 1
        --optimizer sgd --learning-rate 0.01 --schedule constant
        --checkpoint-every 5 --keep-checkpoints 10 --log-interval 0""",
}
