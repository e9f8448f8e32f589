"""What the audits of every engine share: the choice, the budget, and the order of replays."""
