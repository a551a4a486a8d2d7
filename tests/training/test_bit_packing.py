"""The layout of bin indices in BIGINT words."""

from sqltree.training.preprocessing.bit_packing import compute_bit_layout


def test_fields_hold_all_bins_without_overlapping():
    bin_counts = [2, 256, 3, 70_000, 16, 1, *range(200, 220)]
    fields, bundles = compute_bit_layout(bin_counts)
    assert all(field.mask >= bin_count - 1 for field, bin_count in zip(fields, bin_counts, strict=True))
    bits = [(field.word_index, field.shift + bit) for field in fields for bit in range(field.bit_count)]
    assert len(set(bits)) == len(bits)
    assert max(position for _, position in bits) < 63
    assert sorted(index for bundle in bundles for index in bundle.feature_indices) == list(range(len(fields)))


def test_features_with_few_bins_share_one_byte():
    _, bundles = compute_bit_layout([4, 256, 16, 4])
    assert [bundle.feature_indices for bundle in bundles] == [(1,), (2, 0, 3)]
