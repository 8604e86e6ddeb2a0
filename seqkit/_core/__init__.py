"""The LoD, the tensor, the tape and the protocol that every op follows."""
