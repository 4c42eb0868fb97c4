// Plans a graph through the library: step_time GRAPH dp=8,tp=8

#include <cstdio>

#include "planner/base/error.h"
#include "planner/io/documents.h"
#include "planner/search/planner.h"

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw dtplan::InputError("give a graph and a mesh");
    const dtplan::Model model = dtplan::io::open_document(argv[1]).model();
    const dtplan::Plan plan = dtplan::make_plan(model, dtplan::Mesh::parse(argv[2]), {}).plan;
    fmt::print("{} ns a step\n", plan.summary.step_time);
    return 0;
  } catch (const dtplan::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.exit_status();
  }
}
