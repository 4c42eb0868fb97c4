#include "tests/support/cases.h"

#include "planner/io/graphs/graph_json.h"
#include "runtime/host/elements.h"

namespace dtplan::test {
namespace {

Array array_from(const io::Json& values, const TensorType& type) {
  if (!is_floating(type.dtype)) {
    std::vector<int64_t> numbers;
    for (const io::Json& value : values)
      numbers.push_back(value.is_boolean() ? value.get<bool>() : value.get<int64_t>());
    return runtime::array_of(type, numbers);
  }
  std::vector<double> numbers;
  for (const io::Json& value : values)
    numbers.push_back(value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>());
  return runtime::array_of(type, numbers);
}

}  // namespace

Case case_from(const std::string& line) {
  const io::Json json = io::parse_json(line);
  Case made{json["id"],
            at_place([&] { return json["id"].get<std::string>(); },
                     [&] { return io::model_from_json(io::Field(json["graph"])); }),
            {},
            {}};
  const Graph& graph = made.model.graph;
  for (const auto& [key, arrays] :
       {std::pair("inputs", &made.inputs), std::pair("expected", &made.expected)}) {
    for (const auto& item : json[key].items()) {
      const TensorType& type = graph.tensors[graph.find(item.key())].type;
      if (count(item.value()) != element_count(type.shape))
        throw InputError("{}: '{}' has the wrong shape", made.id, item.key());
      arrays->emplace(item.key(), array_from(item.value(), type));
    }
  }
  return made;
}

}  // namespace dtplan::test
