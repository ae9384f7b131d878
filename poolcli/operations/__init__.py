"""Operations, which compute a box of outputs from a box of inputs, and the selection among them."""
