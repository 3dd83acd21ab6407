from pytest_asrdiff.stats.sampling import sample_indices


def sample_keys(keys, size, seed):
    return {keys[index] for index in sample_indices(keys, size, seed)}


def test_sample_depends_on_the_seed_and_not_on_the_order():
    keys = [str(number) for number in range(100)]
    assert sample_keys(keys, 10, 0) == sample_keys(keys[::-1], 10, 0) != sample_keys(keys, 10, 1)
    assert sample_keys(keys, 10, 0) < sample_keys(keys, 20, 0)
