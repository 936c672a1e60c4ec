// Each file of this folder is a module: any script can call `pricing::total(...)`.

fn total(items) {
    if items == () { throw "no items" }
    items.reduce(|sum, item| sum + item.price * item.count, 0)
}
