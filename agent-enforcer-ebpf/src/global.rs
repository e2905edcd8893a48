//! Global functions. The verifier checks one once for a program, and not again at each call on each
//! path, which is most of the time that loading takes.

/// Defines `$name` as a call to a global function `$symbol`. References come before the `;` and
/// numbers after it. The verifier takes the pointers for possibly null; `$null` is the answer then.
macro_rules! global {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident = $symbol:ident($($shared:ident: &$shared_type:ty),*; $($unique:ident: &mut $unique_type:ty),*; $($number:ident: $number_type:ty),*)
        -> $result:ty, or $null:expr, $body:block
    ) => {
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($($shared: &$shared_type,)* $($unique: &mut $unique_type,)* $($number: $number_type,)*) -> $result {
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $symbol($($shared: *const $shared_type,)* $($unique: *mut $unique_type,)* $($number: $number_type,)*) -> $result {
                // SAFETY: the only caller, below, passes references.
                let ($(Some($shared),)* $(Some($unique),)*) = (unsafe { ($($shared.as_ref(),)* $($unique.as_mut(),)*) }) else { return $null };
                $body
            }
            $symbol($($shared,)* $($unique,)* $($number,)*)
        }
    };
}

pub(crate) use global;
