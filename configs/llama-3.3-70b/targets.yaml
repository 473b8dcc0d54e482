H100:
  shard of 4, adapters over their floor: {at_most: 1.35}
