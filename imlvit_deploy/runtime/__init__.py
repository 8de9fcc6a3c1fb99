"""Running a bundle: the public class, the choice of a back end, the parity gate and scheduling."""
