//! Rhai, set up so that nothing goes wrong silently.

use std::any::TypeId;
use std::cell::Cell;

use rhai::packages::{Package, StandardPackage};
use rhai::{
    Array, Blob, Dynamic, Engine, EvalAltResult, ImmutableString, Map, Module, Position, Shared,
    Token,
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
    module.set_indexer_get_fn(|(): &mut (), _: i64| Ok(()));
    register_strict_text(&mut module);
    [StandardPackage::new().as_shared_module(), module.into()]
}

pub fn new(library: &[Shared<Module>]) -> Engine {
    let mut engine = Engine::new_raw();
    for module in library {
        engine.register_global_module(Shared::clone(module));
    }
    limits::apply(&mut engine);
    #[expect(deprecated, reason = "Rhai marks its unstable API so")]
    engine.on_parse_token(|token, _, _| allow_keywords_as_fields(token));
    engine
        .set_strict_variables(true)
        // The cache of strings has a lock, which every core would be after.
        .set_max_strings_interned(0)
        // Fast operators would bypass the strict comparisons.
        .set_fast_operators(false)
        .disable_symbol("eval")
        .disable_symbol("import")
        .on_print(|text| tracing::info!(target: "script", "{text}"))
        .on_debug(|text, _, _| tracing::debug!(target: "script", "{text}"));
    engine
}

/// Payloads have fields named `default`, `new` or `in`, which Rhai would refuse after a dot.
fn allow_keywords_as_fields(token: Token) -> Token {
    const METHODS: [&str; 4] = ["call", "curry", "is_shared", "type_of"];
    thread_local!(static PREVIOUS: Cell<Previous> = const { Cell::new(Previous::Other) });
    let previous = PREVIOUS.replace(if matches!(token, Token::Period | Token::Elvis) {
        Previous::Dot
    } else {
        Previous::Other
    });
    let word = match (previous, &token) {
        (Previous::Dot, Token::Reserved(word)) => word.as_str(),
        (Previous::Dot, keyword) if keyword.is_literal() => keyword.literal_syntax(),
        // After a keyword, Rhai takes these for signs.
        (Previous::Field, Token::UnaryPlus) => return Token::Plus,
        (Previous::Field, Token::UnaryMinus) => return Token::Minus,
        _ => return token,
    };
    if !word.starts_with(char::is_alphabetic) || METHODS.contains(&word) {
        return token;
    }
    PREVIOUS.set(Previous::Field);
    Token::Identifier(Box::new(word.into()))
}

#[derive(Clone, Copy)]
enum Previous {
    Dot,
    Field,
    Other,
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

/// Rhai joins a missing field as empty text, and its `trim` gives `()`, which would erase the field
/// in `body.name = body.name.trim()`.
fn register_strict_text(module: &mut Module) {
    fn refuse() -> Outcome<()> {
        Err(error(format!("`+` cannot join text with {}", convert::describe(&Dynamic::UNIT))))
    }
    module.set_native_fn("+", |_: ImmutableString, (): ()| refuse());
    module.set_native_fn("+", |(): (), _: ImmutableString| refuse());
    rhai::FuncRegistration::new("trim").with_purity(false).set_into_module(
        module,
        |text: &mut ImmutableString| {
            *text = text.trim().into();
            text.clone()
        },
    );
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
                    const_compat: false,
                };
                rhai::FuncRegistration::new(operator).set_into_module_raw(module, types, function);
            }
        }
    }
}
