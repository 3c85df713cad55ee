"""One request from handler lookup to reply: policy, limits, the channel to the client, and subscriptions."""
