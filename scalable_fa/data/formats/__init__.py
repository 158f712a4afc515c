"""One file for each kind of input. Each gives a `Source`, so that an array means the same however it arrives."""
