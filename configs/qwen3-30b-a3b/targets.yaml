H100:
  experts, batch 8, % of the base's speed: {at_least: 90}
  experts, batch 32, % of the base's speed: {at_least: 90}
  experts, batch 8, base over its floor: {at_most: 1.5}
  experts, batch 32, base over its floor: {at_most: 1.5}
