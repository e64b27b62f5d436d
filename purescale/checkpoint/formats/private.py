"""The private name in torch.distributed.checkpoint's format. In the tests, torch reads what we write."""


def storage_info(file: str, offset: int, length: int) -> object:
    """Where a chunk lies. The pickled metadata must spell this class, and no public call makes one."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
