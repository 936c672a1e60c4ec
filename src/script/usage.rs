//! Which parts of a message a script can reach, read off its syntax tree.

use std::collections::BTreeSet;

use rhai::{AST, ASTNode, Expr, ImmutableString, Stmt};

/// The names that a script can use without declaring them.
pub const VARIABLES: [&str; 7] = ["body", "raw", "key", "headers", "ctx", "meta", "vars"];

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Use {
    #[default]
    Never,
    /// Only ever as `variable.field` or `variable["field"]`.
    Fields(BTreeSet<ImmutableString>),
    Whole,
}

impl Use {
    pub fn is_used(&self) -> bool {
        *self != Self::Never
    }

    pub fn includes(&self, field: &str) -> bool {
        match self {
            Self::Never => false,
            Self::Fields(fields) => fields.contains(field),
            Self::Whole => true,
        }
    }

    fn add(&mut self, field: Option<&ImmutableString>) {
        match (&mut *self, field) {
            (Self::Whole, _) => {}
            (_, None) => *self = Self::Whole,
            (Self::Never, Some(field)) => *self = Self::Fields([field.clone()].into()),
            (Self::Fields(fields), Some(field)) => _ = fields.insert(field.clone()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Usage {
    uses: [Use; VARIABLES.len()],
    /// Field names in order of first mention, which is the order in which new fields are written.
    pub field_order: Vec<ImmutableString>,
    /// Plugins that the script calls.
    pub modules: BTreeSet<String>,
    pub may_retry: bool,
    /// False when the script certainly changes nothing.
    pub may_write: bool,
    /// False when the script only ever assigns to `body` as a whole.
    pub reads_body: bool,
}

impl Usage {
    pub fn of(ast: &AST) -> Self {
        let mut usage = Self::default();
        ast.walk(&mut |path| {
            match path {
                [.., parent, ASTNode::Expr(expr)] => usage.visit_expr(expr, parent),
                [.., ASTNode::Stmt(stmt)] => usage.visit_stmt(stmt),
                _ => {}
            }
            true
        });
        usage
    }

    pub fn variable(&self, name: &str) -> &Use {
        const NEVER: &Use = &Use::Never;
        VARIABLES.iter().position(|known| *known == name).map_or(NEVER, |index| &self.uses[index])
    }

    pub fn reads_message(&self) -> bool {
        self.uses.iter().any(Use::is_used)
    }

    /// Where a new field goes among other new fields.
    pub fn field_position(&self, name: &str) -> usize {
        self.field_order.iter().position(|known| known == name).unwrap_or(usize::MAX)
    }

    fn visit_stmt(&mut self, stmt: &Stmt) {
        match stmt {
            Stmt::FnCall(call, _) => self.visit_call(call),
            Stmt::Assignment(_) => self.may_write = true,
            // Rhai's walk does not enter the value of a `break`.
            Stmt::BreakLoop(Some(_), ..) => self.assume_everything(),
            _ => {}
        }
    }

    fn visit_expr(&mut self, expr: &Expr, parent: &ASTNode<'_>) {
        match expr {
            Expr::Variable(variable, ..) if variable.2.is_empty() => {
                if let Some(index) = VARIABLES.iter().position(|name| variable.1 == *name) {
                    self.uses[index].add(accessed_field(expr, parent));
                    self.reads_body |= variable.1 == "body" && !is_overwritten(expr, parent);
                }
            }
            Expr::Variable(variable, ..) => _ = self.modules.insert(variable.2.root().to_owned()),
            Expr::Property(property, _) => self.mention(&property.2),
            Expr::StringConstant(text, _) if matches!(parent, ASTNode::Expr(Expr::Index(..))) => {
                self.mention(text);
            }
            Expr::Map(map, _) => map.0.iter().for_each(|(field, _)| self.mention(&field.name)),
            Expr::FnCall(call, _) | Expr::MethodCall(call, _) => self.visit_call(call),
            _ => {}
        }
    }

    fn visit_call(&mut self, call: &rhai::FnCallExpr) {
        // Any function but an operator may change its first argument.
        self.may_write |= call.op_token.is_none();
        self.may_retry |= call.name == "retry_after";
        if !call.namespace.is_empty() {
            self.modules.insert(call.namespace.root().to_owned());
        }
        if call.capture_parent_scope {
            self.assume_everything();
        }
    }

    fn mention(&mut self, field: &ImmutableString) {
        if !self.field_order.contains(field) {
            self.field_order.push(field.clone());
        }
    }

    fn assume_everything(&mut self) {
        self.uses.fill(Use::Whole);
        (self.may_write, self.reads_body) = (true, true);
    }
}

pub fn is_only_body(ast: &AST) -> bool {
    matches!(ast.statements(), [Stmt::Expr(expr)] if matches!(&**expr, Expr::Variable(variable, ..) if variable.1 == "body"))
}

fn is_overwritten(variable: &Expr, parent: &ASTNode<'_>) -> bool {
    matches!(parent, ASTNode::Stmt(Stmt::Assignment(assignment))
        if !assignment.0.is_op_assignment() && std::ptr::eq(&assignment.1.lhs, variable))
}

/// The field of `variable` that `parent` goes on to, if it is a fixed one.
fn accessed_field<'a>(variable: &Expr, parent: &ASTNode<'a>) -> Option<&'a ImmutableString> {
    let ASTNode::Expr(access @ (Expr::Dot(chain, flags, _) | Expr::Index(chain, flags, _))) =
        parent
    else {
        return None;
    };
    if !std::ptr::eq(&chain.lhs, variable) {
        return None;
    }
    // `BREAK` marks the end of a chain: in `a[b.c]`, `b.c` is the index and not a further step.
    let continues = matches!(access, Expr::Dot(..)) || !flags.contains(rhai::ASTFlags::BREAK);
    let first = match &chain.rhs {
        Expr::Dot(rest, ..) | Expr::Index(rest, ..) if continues => &rest.lhs,
        last => last,
    };
    match first {
        Expr::Property(property, _) => Some(&property.2),
        Expr::StringConstant(name, _) => Some(name),
        _ => None,
    }
}
