//! The fast path: field paths, literals, operators, `if` and assignment, run straight on the scanned
//! payload.
//!
//! Everything here returns `None` for "ask Rhai", at load or in mid-run. Nothing is written until the
//! end, so giving up is always safe, and errors need no second implementation.

use std::borrow::Cow;
use std::cmp::Ordering;

use rhai::{AST, ASTFlags, Dynamic, Expr, FnCallExpr, ImmutableString, Stmt};
use smallvec::SmallVec;

use super::Changes;
use super::convert::{from_scalar, to_scalar, write_scalar};
use super::usage::Usage;
use crate::message::json::{Document, Edit, Scalar, Scanner};
use crate::message::{Format, Message};

pub struct Program(Term);

enum Term {
    Literal(Scalar<'static>),
    Body(ImmutableString, Vec<ImmutableString>),
    Header(ImmutableString),
    Key,
    Not(Box<Term>),
    Binary(Operator, Box<[Term; 2]>),
    /// `||` stops at the first `true`, `&&` at the first `false`.
    ShortCircuit(bool, Vec<Term>),
    Coalesce(Vec<Term>),
    If(Box<[Term; 3]>),
    Block(Vec<Term>),
    SetField(ImmutableString, Box<Term>),
    SetKey(Box<Term>),
}

#[derive(Clone, Copy)]
enum Operator {
    Equal(bool),
    Order(fn(Ordering) -> bool),
    Add,
    Arithmetic(fn(i64, i64) -> Option<i64>, fn(f64, f64) -> f64),
}

impl Program {
    pub fn lower(ast: &AST, vars: &Dynamic) -> Option<Self> {
        // A script's own functions could redefine what is assumed here.
        (!ast.has_functions()).then(|| Lowering { vars }.block(ast.statements()).map(Self))?
    }

    /// If the whole script is a path into `body`: the names along it.
    pub fn path(&self) -> Option<impl Iterator<Item = &ImmutableString>> {
        if let Term::Body(field, deeper) = &self.0 {
            Some([field].into_iter().chain(deeper))
        } else {
            None
        }
    }

    pub fn run(
        &self,
        message: &Message,
        scanner: &mut Scanner,
        usage: &Usage,
    ) -> Option<(Dynamic, Changes)> {
        let body = if usage.reads_body {
            let payload = message.payload().filter(|_| message.format == Format::Json)?;
            scanner.scan(payload).ok().filter(Document::is_object)?
        } else {
            Document { json: b"{}", members: &[] }
        };
        let mut run = Run { message, body, fields: SmallVec::new(), key: None };
        let value = from_scalar(run.eval(&self.0)?);
        let mut changes = Changes::default();
        if !run.fields.is_empty() {
            changes.payload = run.edited_body(usage)?.map(|json| (json.into(), Format::Json));
        }
        if let Some(key) =
            run.key.filter(|key| Some(key) != text_of(message.key.as_deref()).as_ref())
        {
            changes.key = Some(match key {
                Scalar::Null => None,
                key => Some(super::to_bytes(&from_scalar(key)).ok()?),
            });
        }
        Some((value, changes))
    }
}

struct Lowering<'a> {
    vars: &'a Dynamic,
}

impl Lowering<'_> {
    fn block(&self, statements: &[Stmt]) -> Option<Term> {
        match statements {
            [only] => self.statement(only),
            _ => statements
                .iter()
                .map(|each| self.statement(each))
                .collect::<Option<_>>()
                .map(Term::Block),
        }
    }

    fn statement(&self, statement: &Stmt) -> Option<Term> {
        match statement {
            Stmt::Noop(_) => Some(Term::Literal(Scalar::Null)),
            Stmt::Expr(expr) => self.expr(expr),
            Stmt::FnCall(call, _) => self.operator(call),
            Stmt::Block(block) => self.block(block.statements()),
            Stmt::If(flow, _) => {
                let (then, otherwise) = (flow.body.statements(), flow.branch.statements());
                Some(Term::If(
                    [self.expr(&flow.expr)?, self.block(then)?, self.block(otherwise)?].into(),
                ))
            }
            Stmt::Assignment(assignment) if !assignment.0.is_op_assignment() => {
                let value = Box::new(self.expr(&assignment.1.rhs)?);
                match self.expr(&assignment.1.lhs)? {
                    Term::Body(field, deeper) if deeper.is_empty() => {
                        Some(Term::SetField(field, value))
                    }
                    Term::Key => Some(Term::SetKey(value)),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    fn expr(&self, expr: &Expr) -> Option<Term> {
        let all = |exprs: &[Expr]| exprs.iter().map(|expr| self.expr(expr)).collect::<Option<_>>();
        match expr {
            Expr::Variable(variable, ..) if variable.1 == "key" && variable.2.is_empty() => {
                Some(Term::Key)
            }
            Expr::Dot(chain, ..) | Expr::Index(chain, ..) => {
                let Expr::Variable(variable, ..) = &chain.lhs else { return None };
                let mut path = Vec::new();
                steps(expr, &mut path)?;
                match (variable.1.as_str(), path.split_first()?) {
                    _ if !variable.2.is_empty() => None,
                    ("body", (field, deeper)) => Some(Term::Body(field.clone(), deeper.to_vec())),
                    ("headers", (name, [])) => Some(Term::Header(name.clone())),
                    ("vars", (name, [])) => {
                        to_scalar(self.vars.as_map_ref().ok()?.get(name.as_str())?)
                            .map(Term::Literal)
                    }
                    _ => None,
                }
            }
            Expr::FnCall(call, _) => self.operator(call),
            Expr::And(terms, _) => Some(Term::ShortCircuit(false, all(terms)?)),
            Expr::Or(terms, _) => Some(Term::ShortCircuit(true, all(terms)?)),
            Expr::Coalesce(terms, _) => Some(Term::Coalesce(all(terms)?)),
            Expr::Stmt(block) => self.block(block.statements()),
            _ => to_scalar(&expr.get_literal_value(None)?).map(Term::Literal),
        }
    }

    fn operator(&self, call: &FnCallExpr) -> Option<Term> {
        let (left, right) = match &call.args[..] {
            [operand] if call.name == "!" => return Some(Term::Not(self.expr(operand)?.into())),
            [left, right] => (left, right),
            _ => return None,
        };
        let operator = match call.name.as_str() {
            "==" => Operator::Equal(true),
            "!=" => Operator::Equal(false),
            "<" => Operator::Order(Ordering::is_lt),
            "<=" => Operator::Order(Ordering::is_le),
            ">" => Operator::Order(Ordering::is_gt),
            ">=" => Operator::Order(Ordering::is_ge),
            "+" => Operator::Add,
            "-" => Operator::Arithmetic(i64::checked_sub, |a, b| a - b),
            "*" => Operator::Arithmetic(i64::checked_mul, |a, b| a * b),
            "/" => Operator::Arithmetic(i64::checked_div, |a, b| a / b),
            "%" => Operator::Arithmetic(i64::checked_rem, |a, b| a % b),
            _ => return None,
        };
        let (left, right) = (self.expr(left)?, self.expr(right)?);
        // Rhai may read a variable on the left only after the right side has assigned to it.
        (!right.assigns()).then(|| Term::Binary(operator, [left, right].into()))
    }
}

/// The names that follow the first part of a chain such as `a.b["c"].d`.
fn steps(access: &Expr, path: &mut Vec<ImmutableString>) -> Option<()> {
    let (Expr::Dot(chain, flags, _) | Expr::Index(chain, flags, _)) = access else { return None };
    let name = |expr: &Expr| match expr {
        Expr::Property(property, _) => Some(property.2.clone()),
        Expr::StringConstant(name, _) => Some(name.clone()),
        _ => None,
    };
    let ends = matches!(access, Expr::Index(..)) && flags.contains(ASTFlags::BREAK);
    match &chain.rhs {
        rest @ (Expr::Dot(next, ..) | Expr::Index(next, ..)) if !ends => {
            path.push(name(&next.lhs)?);
            steps(rest, path)
        }
        last => name(last).map(|name| path.push(name)),
    }
}

impl Term {
    fn assigns(&self) -> bool {
        match self {
            Self::Literal(_) | Self::Body(..) | Self::Header(_) | Self::Key => false,
            Self::SetField(..) | Self::SetKey(_) => true,
            Self::Not(term) => term.assigns(),
            Self::Binary(_, terms) => terms.iter().any(Self::assigns),
            Self::If(terms) => terms.iter().any(Self::assigns),
            Self::ShortCircuit(_, terms) | Self::Coalesce(terms) | Self::Block(terms) => {
                terms.iter().any(Self::assigns)
            }
        }
    }
}

struct Run<'a> {
    message: &'a Message,
    body: Document<'a>,
    fields: SmallVec<(&'a str, Scalar<'a>), 2>,
    key: Option<Scalar<'a>>,
}

impl<'a> Run<'a> {
    fn eval(&mut self, term: &'a Term) -> Option<Scalar<'a>> {
        Some(match term {
            Term::Literal(Scalar::Text(text)) => Scalar::Text(Cow::Borrowed(text)),
            Term::Literal(value) => value.clone(),
            Term::Body(field, deeper) => self.field(field, deeper)?,
            Term::Header(name) => text_of(self.message.headers.get(name))?,
            Term::Key => self.key.clone().or_else(|| text_of(self.message.key.as_deref()))?,
            Term::Not(operand) => Scalar::Bool(!self.truth(operand)?),
            Term::Binary(operator, sides) => {
                apply(*operator, self.eval(&sides[0])?, &self.eval(&sides[1])?)?
            }
            Term::ShortCircuit(decisive, terms) => {
                for term in terms {
                    if self.truth(term)? == *decisive {
                        return Some(Scalar::Bool(*decisive));
                    }
                }
                Scalar::Bool(!decisive)
            }
            Term::Coalesce(terms) => {
                let mut values = terms.iter().map(|term| self.eval(term));
                values.find(|value| *value != Some(Scalar::Null)).unwrap_or(Some(Scalar::Null))?
            }
            Term::If(parts) => {
                let branch = if self.truth(&parts[0])? { &parts[1] } else { &parts[2] };
                self.eval(branch)?
            }
            Term::Block(terms) => terms.iter().try_fold(Scalar::Null, |_, term| self.eval(term))?,
            Term::SetField(name, value) => {
                let value = self.eval(value)?;
                self.fields.retain(|(other, _)| *other != name.as_str());
                self.fields.push((name, value));
                Scalar::Null
            }
            Term::SetKey(value) => {
                self.key = Some(self.eval(value)?);
                Scalar::Null
            }
        })
    }

    fn truth(&mut self, term: &'a Term) -> Option<bool> {
        if let Scalar::Bool(value) = self.eval(term)? { Some(value) } else { None }
    }

    fn field(&self, name: &str, deeper: &[ImmutableString]) -> Option<Scalar<'a>> {
        if let Some((_, written)) = self.fields.iter().find(|(other, _)| *other == name) {
            return deeper.is_empty().then(|| written.clone());
        }
        descend(self.body.get(name), deeper)?.map_or(Some(Scalar::Null), Scalar::read)
    }

    /// `Some(None)` if every assignment wrote what was there already.
    fn edited_body(&mut self, usage: &Usage) -> Option<Option<Vec<u8>>> {
        let body = self.body;
        self.fields.sort_by_key(|(name, _)| usage.field_position(name));
        let mut values = Vec::with_capacity(64);
        let (mut replaced, mut added) = (SmallVec::<_, 4>::new(), SmallVec::<_, 4>::new());
        for (name, value) in &self.fields {
            let old = body.get(name);
            if old.and_then(Scalar::read).as_ref() != Some(value) {
                let start = values.len();
                write_scalar(value, &mut values).ok()?;
                if old.is_some() { &mut replaced } else { &mut added }
                    .push((*name, start..values.len()));
            }
        }
        if values.is_empty() {
            return Some(None);
        }
        let edit = |name: &[u8], _: &[u8]| {
            let value = replaced.iter().find(|(other, _)| other.as_bytes() == name);
            Ok::<_, ()>(
                value.map_or(Edit::Keep, |(_, at)| Edit::Replace(values[at.clone()].to_vec())),
            )
        };
        let mut out = Vec::with_capacity(body.json.len() + values.len() + 32);
        body.splice(edit, added.into_iter().map(|(name, at)| (name, &values[at])), &mut out)
            .ok()?;
        Some(Some(out))
    }
}

/// Follows `names` into nested objects. `Some(None)` if a field on the way is missing or null.
pub fn descend<'j, 'n>(
    mut found: Option<&'j [u8]>,
    names: impl IntoIterator<Item = &'n ImmutableString>,
) -> Option<Option<&'j [u8]>> {
    for name in names {
        let Some(json) = found.filter(|json| *json != b"null") else { return Some(None) };
        let mut members = Vec::new();
        Document::scan(json, &mut members).ok().filter(Document::is_object)?;
        let member = members.iter().rfind(|member| member.name(json) == name.as_bytes());
        found = member.map(|member| &json[member.value.clone()]);
    }
    Some(found)
}

fn text_of(bytes: Option<&[u8]>) -> Option<Scalar<'_>> {
    bytes.map_or(Some(Scalar::Null), |bytes| Some(Scalar::Text(str::from_utf8(bytes).ok()?.into())))
}

fn apply<'a>(operator: Operator, left: Scalar<'a>, right: &Scalar<'_>) -> Option<Scalar<'a>> {
    use Scalar::{Bool, Float, Int, Null, Text};
    Some(match (operator, left, right) {
        (Operator::Equal(wanted), Null, other) => Bool((*other == Null) == wanted),
        (Operator::Equal(wanted), _, Null) => Bool(!wanted),
        (Operator::Equal(wanted), Bool(left), Bool(right)) => Bool((left == *right) == wanted),
        (Operator::Equal(wanted), left, right) => Bool(compare(&left, right)?.is_eq() == wanted),
        (Operator::Order(holds), left, right) => Bool(holds(compare(&left, right)?)),
        (Operator::Add, Text(left), Text(right)) => Text([&*left, right].concat().into()),
        (Operator::Add, left, right) => {
            apply(Operator::Arithmetic(i64::checked_add, |a, b| a + b), left, right)?
        }
        (Operator::Arithmetic(whole, _), Int(left), Int(right)) => Int(whole(left, *right)?),
        (Operator::Arithmetic(_, real), left, right) => Float(real(float(&left)?, float(right)?)),
    })
}

fn compare(left: &Scalar<'_>, right: &Scalar<'_>) -> Option<Ordering> {
    match (left, right) {
        (Scalar::Int(left), Scalar::Int(right)) => Some(left.cmp(right)),
        (Scalar::Text(left), Scalar::Text(right)) => Some(left.cmp(right)),
        _ => {
            // Rhai compares floats with a tolerance. Leave it the close calls.
            let (left, right) = (float(left)?, float(right)?);
            let clear = (left - right).abs() > 1e-9 * left.abs().max(right.abs()).max(1.0);
            left.partial_cmp(&right).filter(|_| clear)
        }
    }
}

fn float(value: &Scalar<'_>) -> Option<f64> {
    match *value {
        Scalar::Int(whole) => Some(whole as f64),
        Scalar::Float(real) => Some(real),
        _ => None,
    }
}
