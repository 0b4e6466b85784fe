def rows():
    x = [i / 4 for i in range(20)]
    return x, [3 * value + (-1) ** i for i, value in enumerate(x)]
