//! Stops a script that runs away.
//!
//! Rhai's own size limits measure a whole array on every `push`, which makes honest loops quadratic.
//! Instead the process's memory is looked at each time a coarse clock ticks in mid-script. Short
//! scripts rarely see a tick, and no script can grow much between two, since filling memory takes
//! time. The few functions that can ask for any amount in one call are bounded here.

use std::cell::Cell;
use std::time::Duration;

use rhai::{Array, Blob, Dynamic, Engine, ImmutableString, Module};

use super::engine::{Outcome, error};
use crate::units::MIB;

const MAX_OPERATIONS: u64 = 10_000_000;
const MAX_CALL_DEPTH: usize = 32;
const MAX_EXPRESSION_DEPTH: usize = 128;
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_MEMORY: usize = 256 * MIB;
/// A longer gap is a wait for a reply or a frozen process, not the script's own work.
const MAX_TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default)]
struct Meter {
    last_tick: coarsetime::Instant,
    worked: Duration,
    memory_at_first_tick: Option<usize>,
}

thread_local!(static METER: Cell<Meter> = Cell::default());

pub fn apply(engine: &mut Engine) {
    engine
        .set_max_operations(MAX_OPERATIONS)
        .set_max_call_levels(MAX_CALL_DEPTH)
        .set_max_expr_depths(MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_DEPTH)
        .on_progress(|operations| exceeded_limit(operations).map(Dynamic::from));
}

fn exceeded_limit(operations: u64) -> Option<String> {
    let now = coarsetime::Instant::now_without_cache_update();
    let mut meter = METER.get();
    if operations == 1 {
        METER.set(Meter { last_tick: now, worked: Duration::ZERO, memory_at_first_tick: None });
        return None;
    } else if now == meter.last_tick {
        return None;
    }
    meter.worked += Duration::from(now.duration_since(meter.last_tick)).min(MAX_TICK);
    meter.last_tick = now;
    let memory = memory_stats::memory_stats().map_or(0, |usage| usage.physical_mem);
    let grown = memory.saturating_sub(*meter.memory_at_first_tick.get_or_insert(memory));
    METER.set(meter);
    if grown > MAX_MEMORY {
        Some(too_large())
    } else {
        (meter.worked > MAX_TIME).then(|| format!("the script ran for over {MAX_TIME:?}"))
    }
}

fn too_large() -> String {
    format!("the script needs over {} MiB of memory", MAX_MEMORY / MIB)
}

/// `count` as a length, if that many items of `size` bytes are allowed.
pub fn bounded(count: impl TryInto<usize>, size: usize) -> Outcome<usize> {
    let count = count.try_into().unwrap_or(0);
    if count.saturating_mul(size) > MAX_MEMORY { Err(error(too_large())) } else { Ok(count) }
}

pub fn register_bounded_functions(module: &mut Module) {
    fn pad_text(text: &mut ImmutableString, length: i64, fill: &str) -> Outcome<()> {
        let missing = bounded(length, 4)?.saturating_sub(text.chars().count());
        *text += fill.chars().cycle().take(missing).collect::<String>();
        Ok(())
    }
    fn replace(text: &mut ImmutableString, from: &str, to: &str) -> Outcome<ImmutableString> {
        bounded(text.matches(from).count(), to.len())?;
        *text = text.replace(from, to).into();
        Ok(text.clone())
    }
    fn mutating(name: &str) -> rhai::FuncRegistration {
        rhai::FuncRegistration::new(name).with_purity(false)
    }
    mutating("pad").set_into_module(module, pad_text);
    mutating("pad").set_into_module(
        module,
        |text: &mut ImmutableString, length: i64, fill: char| {
            pad_text(text, length, &fill.to_string())
        },
    );
    mutating("pad").set_into_module(
        module,
        |array: &mut Array, length: i64, fill: Dynamic| -> Outcome<()> {
            let size = size_of::<Dynamic>() * (1 + fill.to_string().len());
            array.resize(bounded(length, size)?.max(array.len()), fill);
            Ok(())
        },
    );
    mutating("pad").set_into_module(
        module,
        |blob: &mut Blob, length: i64, fill: i64| -> Outcome<()> {
            blob.resize(bounded(length, 1)?.max(blob.len()), fill as u8);
            Ok(())
        },
    );
    mutating("replace").set_into_module(module, replace);
    mutating("replace")
        .set_into_module(module, |text: &mut ImmutableString, from: char, to: &str| {
            replace(text, &from.to_string(), to)
        });
    mutating("replace")
        .set_into_module(module, |text: &mut ImmutableString, from: &str, to: char| {
            replace(text, from, &to.to_string())
        });
    mutating("replace").set_into_module(
        module,
        |text: &mut ImmutableString, from: char, to: char| {
            replace(text, &from.to_string(), &to.to_string())
        },
    );
    module.set_native_fn("blob", |length: i64| Ok(vec![0u8; bounded(length, 1)?]));
    module
        .set_native_fn("blob", |length: i64, fill: i64| Ok(vec![fill as u8; bounded(length, 1)?]));
    let no_sleep = || -> Outcome<()> { Err(error("a script cannot sleep; use a `delay` stage")) };
    module.set_native_fn("sleep", move |_: i64| no_sleep());
    module.set_native_fn("sleep", move |_: f64| no_sleep());
}
