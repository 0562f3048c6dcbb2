//! Cutting a batch into runs, without allocating.

/// Hands `items` to `each` in slices of at most `N`.
#[inline(always)]
pub fn in_runs<const N: usize, T: Copy>(
    mut items: impl Iterator<Item = T>,
    mut each: impl FnMut(&[T]),
) {
    while let Some(first) = items.next() {
        let mut run = [first; N];
        let mut len = 1;
        for (place, item) in run[1..].iter_mut().zip(&mut items) {
            *place = item;
            len += 1;
        }
        each(&run[..len]);
        if len < N {
            return;
        }
    }
}
