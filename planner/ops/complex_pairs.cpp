#include "planner/ops/complex_pairs.h"

#include <algorithm>

#include "planner/base/text.h"

namespace dtplan {
namespace {

bool is_among(std::string_view word, std::string_view words) {
  const std::vector<std::string_view> all = split(words, ' ');
  return std::ranges::find(all, word) != all.end();
}

/// These treat a number's two parts alike, so on pairs they need only their dims and sizes changed.
constexpr std::string_view kPartwise =
    "alias detach detach_ lift_fresh lift_fresh_copy resolve_conj resolve_neg clone contiguous neg view "
    "_unsafe_view reshape expand broadcast_to unsqueeze squeeze flatten unflatten transpose permute movedim "
    "slice select narrow split split_with_sizes chunk unbind flip repeat index index_select sum mean cumsum "
    "slice_backward select_backward zeros_like empty_like";
constexpr std::string_view kDimArguments = "dim dims dim0 dim1 start_dim end_dim source destination";

Attribute whole_number(int64_t number) { return {number}; }

/// The real ops for one op.
class PairOps {
 public:
  PairOps(GraphBuilder& builder, const ComplexPairs& pairs, NodeSpec spec)
      : builder_(builder), pairs_(pairs), spec_(std::move(spec)) {
    name_ = builder.registry().parse_name(spec_.op).base;
    if (name_.starts_with("aten.")) name_.erase(0, name_.find('.') + 1);
    if (Attribute* dtype = find("dtype"); dtype != nullptr && dtype->as<std::string>() != nullptr) {
      const std::optional<DType> part = complex_part_type(*dtype->as<std::string>());
      asks_for_real_ = !part;
      if (part) *dtype = {std::string(to_string(*part))};
    }
  }

  /// Adds them, and says whether the results are complex.
  bool add(bool takes_complex) {
    if (is_among(name_, kPartwise) && takes_complex && !asks_for_real_) {
      add_partwise(spec_);
      return true;
    }
    std::optional<Attribute> result = complex_result(takes_complex);
    const bool is_complex = result.has_value();
    if (!result) result = real_result();
    require(result.has_value(),
            "it has no form for complex tensors, which are held as pairs of reals; write it on "
            "torch.view_as_real's");
    builder_.add_node(
        {"aten.alias.default", {{"self", *result}}, spec_.results, spec_.module, "", false, spec_.autograd});
    return is_complex;
  }

 private:
  Attribute* find(std::string_view name) {
    const auto found = std::ranges::find(spec_.arguments, name, &Argument::name);
    return found == spec_.arguments.end() || found->value.is_none() ? nullptr : &found->value;
  }

  Attribute given(std::string_view name) {
    const Attribute* value = find(name);
    require(value != nullptr, "argument '{}' is missing", name);
    return *value;
  }

  TensorType type_of(const Attribute& tensor) const {
    require(tensor.as<Slot>() != nullptr, "a tensor is needed, not {}", to_string(tensor));
    return builder_.graph().tensors[tensor.as<Slot>()->index].type;
  }

  bool is_complex(const Attribute& value) const {
    const Slot* slot = value.as<Slot>();
    return slot != nullptr ? pairs_.is_complex(slot->index) : value.as<Attribute::List>() != nullptr;
  }

  Attribute call(std::string op, std::vector<Argument> arguments) {
    const std::string name = builder_.fresh_name(spec_.results.empty() ? "pairs" : spec_.results[0].name);
    builder_.add_node(
        {std::move(op), std::move(arguments), {{name}}, spec_.module, "", false, spec_.autograd});
    return {Slot{builder_.graph().find(name)}};
  }
  Attribute unary(std::string op, const Attribute& x) { return call(std::move(op), {{"self", x}}); }
  Attribute binary(std::string op, const Attribute& a, const Attribute& b) {
    return call(std::move(op), {{"self", a}, {"other", b}});
  }

  Attribute part(const Attribute& pairs, int64_t index) {
    return call("select", {{"self", pairs}, {"dim", whole_number(-1)}, {"index", whole_number(index)}});
  }
  Attribute joined(const Attribute& real, const Attribute& imaginary) {
    return call("stack", {{"tensors", {Attribute::List{real, imaginary}}}, {"dim", whole_number(-1)}});
  }
  /// A real tensor or number, shaped to meet both parts.
  Attribute for_both_parts(const Attribute& real) {
    return real.as<Slot>() == nullptr ? real : call("unsqueeze", {{"self", real}, {"dim", whole_number(-1)}});
  }

  /// Any tensor or number as pairs. A number takes the precision of the op's tensors.
  Attribute as_pairs(const Attribute& value) {
    if (value.as<Slot>() != nullptr)
      return is_complex(value) ? value : joined(value, unary("zeros_like", value));
    const Attribute::List parts =
        is_complex(value) ? *value.as<Attribute::List>() : Attribute::List{value, {0.0}};
    require(parts.size() == 2, "a complex number is its two parts, not {}", to_string(value));
    const bool has_tensor = std::ranges::any_of(spec_.arguments, &Attribute::holds_tensor, &Argument::value);
    DType dtype = has_tensor ? DType::float32 : DType::float64;
    for (const Argument& argument : spec_.arguments) {
      if (argument.value.as<Slot>() != nullptr) dtype = promote(dtype, type_of(argument.value).dtype);
    }
    const auto scalar = [&](const Attribute& number) {
      return call("scalar_tensor", {{"s", number}, {"dtype", {std::string(to_string(dtype))}}});
    };
    const Attribute real = scalar(parts[0]);
    return joined(real, scalar(parts[1]));
  }

  Attribute conjugate(const Attribute& pairs) {
    const Attribute real = part(pairs, 0);
    return joined(real, unary("neg", part(pairs, 1)));
  }
  Attribute magnitude(const Attribute& pairs) {
    return call("linalg_vector_norm", {{"self", pairs}, {"dim", whole_number(-1)}});
  }
  Attribute polar(const Attribute& length, const Attribute& angle) {
    const Attribute cosine = unary("cos", angle);
    const Attribute unit = joined(cosine, unary("sin", angle));
    return binary("mul", unit, for_both_parts(length));
  }

  Attribute product(const Attribute& a, const Attribute& b) {
    const Attribute first = as_pairs(is_complex(a) ? a : b);
    if (is_complex(a) && is_complex(b)) return binary("dtplan.complex_mul", first, as_pairs(b));
    return binary("mul", first, for_both_parts(is_complex(a) ? b : a));
  }

  Attribute quotient(const Attribute& a, const Attribute& b) {
    const Attribute dividend = as_pairs(a);
    if (!is_complex(b)) return binary("div", dividend, for_both_parts(b));
    const Attribute divisor = as_pairs(b);
    const Attribute scaled = binary("dtplan.complex_mul", dividend, conjugate(divisor));
    return binary("div", scaled, unary("square", for_both_parts(magnitude(divisor))));
  }

  /// The op itself, with its tensors and numbers `names` as pairs.
  std::vector<Argument> with_pairs(std::string_view names) {
    std::vector<Argument> arguments = spec_.arguments;
    for (Argument& argument : arguments) {
      if (is_among(argument.name, names)) argument.value = as_pairs(argument.value);
    }
    return arguments;
  }

  /// Renumbers the dims that count from the end, and extends the lists that have an entry for each dim.
  void add_partwise(NodeSpec spec) {
    const auto has = [&](std::string_view name) { return find(name) != nullptr; };
    const int64_t rank = has("self") ? type_of(given("self")).rank() - 1 : 0;
    require(name_ != "view" || !has("dtype"), "a complex tensor cannot be viewed as another dtype");
    const auto renumber = [](Attribute& dim) {
      if (auto* number = std::get_if<int64_t>(&dim.value); number != nullptr && *number < 0) --*number;
    };
    for (Argument& argument : spec.arguments) {
      auto* items = std::get_if<Attribute::List>(&argument.value.value);
      if (is_among(argument.name, kDimArguments)) {
        renumber(argument.value);
        if (items != nullptr) std::ranges::for_each(*items, renumber);
      }
      if (items == nullptr) continue;
      if (is_among(argument.name, "size shape input_sizes")) items->push_back(whole_number(2));
      if (argument.name == "repeats") items->push_back(whole_number(1));
      if (name_ == "permute") items->push_back(whole_number(rank));
    }
    const auto set = [&](const std::string& name, Attribute value) {
      std::erase_if(spec.arguments, [&](const Argument& argument) { return argument.name == name; });
      spec.arguments.push_back({name, std::move(value)});
    };
    if (name_ == "flatten" && !has("end_dim")) set("end_dim", whole_number(-2));
    const auto* dims = has("dim") ? find("dim")->as<Attribute::List>() : nullptr;
    if (is_among(name_, "sum mean") && (!has("dim") || (dims != nullptr && dims->empty()))) {
      require(rank > 0, "a complex scalar has no dim to reduce");
      Attribute::List all;
      for (int64_t dim = 0; dim < rank; ++dim) all.push_back(whole_number(dim));
      set("dim", {all});
      spec.op = name_;  // The overload that was named may have no `dim`.
    }
    builder_.add_node(spec);
  }

  Attribute concatenated() {
    const Attribute tensors = given("tensors");
    require(tensors.as<Attribute::List>() != nullptr, "tensors must be a list");
    Attribute::List parts;
    for (const Attribute& tensor : *tensors.as<Attribute::List>()) parts.push_back(as_pairs(tensor));
    const int64_t* dim = find("dim") != nullptr ? find("dim")->as<int64_t>() : nullptr;
    const int64_t along = dim == nullptr ? 0 : *dim - (*dim < 0 ? 1 : 0);
    return call(spec_.op, {{"tensors", {parts}}, {"dim", whole_number(along)}});
  }

  Attribute gathered() {
    const Attribute table = given("self");
    const auto from = [&](int64_t index) {
      return call("gather", {{"self", part(table, index)}, {"dim", given("dim")}, {"index", given("index")}});
    };
    const Attribute real = from(0);
    return joined(real, from(1));
  }

  /// The op on a real `self` if it has one, and with a real dtype, as factories and casts take them.
  Attribute on_real_parts() {
    std::vector<Argument> arguments = spec_.arguments;
    for (Argument& argument : arguments) {
      if (argument.value.as<Slot>() != nullptr && is_complex(argument.value))
        argument.value = part(argument.value, 0);
    }
    return call(spec_.op, std::move(arguments));
  }

  Attribute with_zero_imaginary(const Attribute& real) { return joined(real, unary("zeros_like", real)); }

  std::optional<Attribute> complex_result(bool takes_complex) {
    if (asks_for_real_) return std::nullopt;
    if (name_ == "view_as_complex") {
      const TensorType type = type_of(given("self"));
      require(type.rank() > 0 && type.shape.back() == 2, "its last dim must have size 2");
      return given("self");
    }
    if (name_ == "polar") return polar(given("abs"), given("angle"));
    if (name_ == "complex") {
      const Attribute zeros = unary("zeros_like", binary("add", given("real"), given("imag")));
      const Attribute real = binary("expand_as", given("real"), zeros);
      return joined(real, binary("expand_as", given("imag"), zeros));
    }
    if (is_among(name_, "_conj conj conj_physical _conj_physical")) return conjugate(as_pairs(given("self")));
    if (name_ == "mul") return product(given("self"), given("other"));
    if (name_ == "div") return quotient(given("self"), given("other"));
    if (name_ == "reciprocal") return quotient({1.0}, given("self"));
    if (is_among(name_, "add sub rsub")) return call(name_, with_pairs("self other"));
    if (is_among(name_, "cat concat stack")) return concatenated();
    if (name_ == "gather") return gathered();
    if (name_ == "t") {
      const int64_t last = type_of(given("self")).rank() > 2 ? 1 : 0;
      return call("transpose",
                  {{"self", given("self")}, {"dim0", whole_number(0)}, {"dim1", whole_number(last)}});
    }
    if (name_ == "exp") {
      const Attribute length = unary("exp", part(given("self"), 0));
      return polar(length, part(given("self"), 1));
    }
    if (name_ == "sgn") {
      const Attribute length = for_both_parts(magnitude(given("self")));
      const Attribute is_zero = binary("eq", length, {0.0});
      return binary("div", given("self"), binary("add", length, is_zero));
    }
    if (name_ == "where") {
      std::vector<Argument> arguments = with_pairs("self other");
      std::erase_if(arguments, [](const Argument& argument) { return argument.name == "condition"; });
      arguments.push_back({"condition", for_both_parts(given("condition"))});
      return call("where", std::move(arguments));
    }
    if (name_ == "type_as" && is_complex(given("other"))) return call(name_, with_pairs("self"));
    if (is_among(name_, "to _to_copy") && takes_complex) return call(spec_.op, spec_.arguments);
    if (is_among(name_,
                 "to _to_copy zeros ones empty zeros_like ones_like empty_like new_zeros new_ones new_empty"))
      return with_zero_imaginary(on_real_parts());
    return std::nullopt;
  }

  std::optional<Attribute> real_result() {
    if (name_ == "view_as_real") return given("self");
    if (name_ == "real" || name_ == "imag") return part(given("self"), name_ == "imag" ? 1 : 0);
    if (name_ == "abs") return magnitude(given("self"));
    if (name_ == "angle") {
      const Attribute imaginary = part(given("self"), 1);
      return binary("atan2", imaginary, part(given("self"), 0));
    }
    const bool to_bool = asks_for_real_ && *find("dtype")->as<std::string>() == "bool";
    if (is_among(name_, "zeros_like ones_like empty_like new_zeros new_ones new_empty") ||
        (is_among(name_, "to _to_copy type_as") && !to_bool))
      return on_real_parts();
    return std::nullopt;
  }

  GraphBuilder& builder_;
  const ComplexPairs& pairs_;
  NodeSpec spec_;
  std::string name_;            ///< Without "aten." and its overload.
  bool asks_for_real_ = false;  ///< It has a `dtype` that is not complex.
};

}  // namespace

std::optional<DType> complex_part_type(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  if (name == "complex32") return DType::float16;
  if (name == "complex64") return DType::float32;
  return name == "complex128" ? std::optional(DType::float64) : std::nullopt;
}

bool ComplexPairs::add_node(const NodeSpec& spec, bool declares_complex) {
  bool takes_complex = false;
  if (!tensors_.empty()) {
    for (Argument argument : spec.arguments)
      for_each_slot(argument.value, [&](int tensor) { takes_complex = takes_complex || is_complex(tensor); });
  }
  if (!takes_complex && !declares_complex) return false;
  if (PairOps(builder_, *this, spec).add(takes_complex)) {
    for (const ResultSpec& result : spec.results) mark(builder_.graph().find(result.name));
  }
  return true;
}

}  // namespace dtplan
