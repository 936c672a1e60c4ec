//! Rhai, set up so that nothing goes wrong silently.

use std::any::TypeId;

use rhai::packages::{Package, StandardPackage};
use rhai::{
    Array, Blob, Dynamic, Engine, EvalAltResult, ImmutableString, Map, Module, Position, Shared,
};

use super::{Stop, convert, functions, limits};
use crate::clock::Clock;
use crate::units::parse_duration;

pub type Outcome<T> = Result<T, Box<EvalAltResult>>;

/// An error that a script can catch, and that is told apart from the script's own `throw`.
pub fn error(cause: impl std::fmt::Display) -> Box<EvalAltResult> {
    EvalAltResult::ErrorArithmetic(cause.to_string(), Position::NONE).into()
}

/// The functions of every script. Made once, since that takes milliseconds.
pub fn library(clock: Clock) -> [Shared<Module>; 2] {
    let mut module = Module::new();
    functions::register(&mut module, clock);
    limits::register_bounded_functions(&mut module);
    register_verdicts(&mut module);
    register_strict_comparisons(&mut module);
    // A field of a missing field is missing too, so `body.user.tier ?? "free"` works.
    module.set_indexer_get_fn(|(): &mut (), _: ImmutableString| Ok(()));
    [StandardPackage::new().as_shared_module(), module.into()]
}

pub fn new(library: &[Shared<Module>]) -> Engine {
    let mut engine = Engine::new_raw();
    for module in library {
        engine.register_global_module(Shared::clone(module));
    }
    limits::apply(&mut engine);
    engine
        .set_strict_variables(true)
        // Fast operators would bypass the strict comparisons.
        .set_fast_operators(false)
        .disable_symbol("eval")
        .disable_symbol("import")
        .on_print(|text| tracing::info!(target: "script", "{text}"))
        .on_debug(|text, _, _| tracing::debug!(target: "script", "{text}"));
    engine
}

/// These end the script, and no `catch` can stop them.
fn register_verdicts(module: &mut Module) {
    fn stop(stop: Stop) -> Outcome<()> {
        Err(EvalAltResult::ErrorTerminated(Dynamic::from(stop), Position::NONE).into())
    }
    module.set_native_fn("discard", || stop(Stop::Discard("discarded".into())));
    module.set_native_fn("discard", |reason: &str| stop(Stop::Discard(reason.into())));
    module.set_native_fn("retry_after", || stop(Stop::Retry(None)));
    module.set_native_fn("retry_after", |wait: &str| {
        stop(Stop::Retry(Some(parse_duration(wait).map_err(error)?)))
    });
}

/// Rhai answers `() > 1` and `"5" == 5` with a quiet `false`.
fn register_strict_comparisons(module: &mut Module) {
    let text = [TypeId::of::<ImmutableString>(), TypeId::of::<char>()];
    let others = [
        TypeId::of::<()>(),
        TypeId::of::<bool>(),
        TypeId::of::<Array>(),
        TypeId::of::<Map>(),
        TypeId::of::<Blob>(),
    ];
    let unordered = [&text[..], &others].concat();
    for (operators, mismatched) in
        [(&["<", "<=", ">", ">="][..], &unordered[..]), (&["==", "!="], &text)]
    {
        for (&operator, &other) in
            operators.iter().flat_map(|op| mismatched.iter().map(move |ty| (op, ty)))
        {
            let numbers = [TypeId::of::<i64>(), TypeId::of::<f64>()];
            for types in numbers.into_iter().flat_map(|number| [[number, other], [other, number]]) {
                let refuse = move |_: Option<rhai::NativeCallContext<'_>>,
                                   sides: &mut [&mut Dynamic]| {
                    let sides: Vec<_> = sides.iter().map(|side| convert::describe(side)).collect();
                    Err(error(format!("`{operator}` cannot compare {}", sides.join(" with "))))
                };
                let function = rhai::RhaiFunc::Pure {
                    func: Shared::new(refuse),
                    has_context: false,
                    is_pure: true,
                    is_volatile: false,
                };
                rhai::FuncRegistration::new(operator).set_into_module_raw(module, types, function);
            }
        }
    }
}
