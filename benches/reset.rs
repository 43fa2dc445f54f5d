//! Not written yet.

fn main() {
    unimplemented!()
}
