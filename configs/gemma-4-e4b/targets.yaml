H100:
  floor, % of the base's speed: {at_least: 88}
  floor, base over its floor: {at_most: 1.4}
