//! Finds a call of a function that does not exist. Rhai would notice only when a message came.

use rhai::{AST, ASTNode, Engine, Expr, FuncInfo, LexError, ParseError, ParseErrorType, Stmt};

/// Rhai's evaluator answers these itself.
const BUILT_IN: [&str; 7] =
    ["Fn", "call", "curry", "is_def_fn", "is_def_var", "is_shared", "type_of"];

/// Methods are left alone: a map's field can hold a function.
pub fn check(engine: &Engine, ast: &AST) -> Result<(), ParseError> {
    let exists = |name: &str| {
        let has_name = |function: FuncInfo<'_>| (function.metadata.name == name).then_some(());
        BUILT_IN.contains(&name)
            || ast.iter_functions().any(|function| function.name == name)
            || !engine.collect_fn_metadata(None, has_name, true).is_empty()
    };
    let mut unknown = None;
    ast.walk(&mut |path| {
        if let [.., ASTNode::Expr(Expr::FnCall(call, at)) | ASTNode::Stmt(Stmt::FnCall(call, at))] =
            path
            && call.name.starts_with(char::is_alphabetic)
            && !exists(&call.name)
        {
            let cause = LexError::ImproperSymbol(
                String::new(),
                format!("there is no function `{}`", call.name),
            );
            unknown = Some(ParseError(ParseErrorType::BadInput(cause).into(), *at));
        }
        unknown.is_none()
    });
    unknown.map_or(Ok(()), Err)
}
