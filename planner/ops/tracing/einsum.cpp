#include "planner/ops/tracing/einsum.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "planner/base/error.h"
#include "planner/base/text.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

namespace dtplan {
namespace {

constexpr int kLabelCount = 128;

struct Term {
  Value value;
  Labels labels;
};

bool mentions(const Labels& labels, int label) { return std::ranges::find(labels, label) != labels.end(); }

/// Replaces the dims that share a label by their diagonal.
Term without_repeats(const Term& term) {
  Labels labels;
  Shape shape;
  std::vector<int> addressing;
  std::vector<int> repeated;
  for (int dim = 0; dim < count(term.labels); ++dim) {
    const int first = static_cast<int>(std::ranges::find(labels, term.labels[dim]) - labels.begin());
    addressing.push_back(first < count(labels) ? prim::kIndexed : first);
    if (first < count(labels)) {
      if (shape[first] != term.value.size(dim)) throw InputError("a repeated subscript has two sizes");
      repeated.push_back(first);
      continue;
    }
    labels.push_back(term.labels[dim]);
    shape.push_back(term.value.size(dim));
  }
  if (repeated.empty()) return term;
  std::vector<Value> indices;
  indices.reserve(repeated.size());
  for (const int dim : repeated) indices.push_back(iota_along(shape, dim));
  return {gather(term.value, addressing, indices, shape), labels};
}

/// Sums over the dims whose label fails `keeps`; a dim of size 1 is just dropped.
template <class Keeps>
Term keep_only(const Term& term, Keeps&& keeps) {
  Labels labels;
  Dims dropped;
  for (int dim = 0; dim < count(term.labels); ++dim) {
    if (keeps(term.labels[dim], term.value.size(dim))) {
      labels.push_back(term.labels[dim]);
    } else {
      dropped.push_back(dim);
    }
  }
  return {reduced_count(term.value, dropped) == 1 ? squeeze(term.value, dropped) : sum(term.value, dropped),
          labels};
}

using Sizes = std::array<int64_t, kLabelCount>;

/// `needed` lists the labels that later operands or the result have, in the order to give them.
Term contract(Term lhs, Term rhs, const Labels& needed, const Sizes& sizes) {
  lhs = keep_only(lhs,
                  [&](int label, int64_t) { return mentions(needed, label) || mentions(rhs.labels, label); });
  rhs = keep_only(rhs,
                  [&](int label, int64_t) { return mentions(needed, label) || mentions(lhs.labels, label); });
  Labels labels;
  Shape shape;
  for (const int label : needed) {
    if (mentions(labels, label) || !(mentions(lhs.labels, label) || mentions(rhs.labels, label))) continue;
    labels.push_back(label);
    shape.push_back(sizes[label]);
  }
  const DType dtype = promote(lhs.value.dtype(), rhs.value.dtype());
  return {Value::emit(prim::Contract{lhs.labels, rhs.labels, labels},
                      {cast(lhs.value, dtype), cast(rhs.value, dtype)}, {shape, dtype}),
          labels};
}

Labels implicit_result(const std::vector<Term>& terms) {
  Labels result;
  for (int label = 0; label < kLabelCount; ++label) {
    int64_t uses = 0;
    for (const Term& term : terms) uses += std::ranges::count(term.labels, label);
    if (uses == 1 || (uses > 1 && label < kEllipsisEnd)) result.push_back(label);
  }
  return result;
}

Sizes label_sizes(const std::vector<Term>& terms) {
  Sizes sizes;
  sizes.fill(-1);
  for (const Term& term : terms) {
    for (int dim = 0; dim < count(term.labels); ++dim) {
      int64_t& size = sizes[term.labels[dim]];
      const int64_t own = term.value.size(dim);
      if (size == -1 || size == 1) size = own;
      if (own != 1 && own != size) {
        throw InputError("dim {} of shape {} has size {}, but must match size {} of shape {}", dim,
                         to_string(term.value.shape()), own, size, to_string(terms[0].value.shape()));
      }
    }
  }
  return sizes;
}

}  // namespace

int letter_count(std::string_view text) {
  return static_cast<int>(std::ranges::count_if(text, [](unsigned char c) { return std::isalpha(c) != 0; }));
}

Labels parse_labels(std::string_view text, int ellipsis_dims) {
  Labels labels;
  for (size_t at = 0; at < text.size(); ++at) {
    if (at == text.find("...")) {
      for (int dim = -ellipsis_dims; dim < 0; ++dim) labels.push_back(kEllipsisEnd + dim);
      at += 2;
    } else if (letter_count(text.substr(at, 1)) == 1) {
      labels.push_back(static_cast<unsigned char>(text[at]));
    } else if (text[at] != ' ') {
      throw InputError("subscripts '{}' may hold only letters and one '...'", text);
    }
  }
  return labels;
}

Value einsum(std::string_view equation, const std::vector<Value>& operands) {
  const size_t arrow = equation.find("->");
  std::vector<std::string_view> subscripts = split(equation.substr(0, arrow), ',');
  if (subscripts.empty()) subscripts.emplace_back();
  if (subscripts.size() != operands.size()) {
    throw InputError("equation '{}' is for {} operands, not {}", equation, subscripts.size(),
                     operands.size());
  }
  std::vector<Term> terms;
  int ellipsis_dims = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const int spare = std::max(0, operands[i].rank() - letter_count(subscripts[i]));
    terms.push_back({operands[i], parse_labels(subscripts[i], spare)});
    if (count(terms[i].labels) != operands[i].rank()) {
      throw InputError("shape {} does not have the dims '{}'", to_string(operands[i].shape()), subscripts[i]);
    }
    ellipsis_dims = std::max(ellipsis_dims, spare);
  }
  const Labels result = arrow == std::string_view::npos
                            ? implicit_result(terms)
                            : parse_labels(equation.substr(arrow + 2), ellipsis_dims);
  const Sizes sizes = label_sizes(terms);
  for (const int label : result) {
    if (sizes[label] < 0 || std::ranges::count(result, label) > 1) {
      throw InputError("the result of '{}' repeats a subscript, or has one that no operand has", equation);
    }
  }
  for (Term& term : terms) {
    term = keep_only(without_repeats(term), [&](int label, int64_t size) { return size == sizes[label]; });
  }

  Term total = terms[0];
  for (size_t next = 1; next < terms.size(); ++next) {
    Labels needed = result;
    for (size_t later = next + 1; later < terms.size(); ++later) {
      needed.insert(needed.end(), terms[later].labels.begin(), terms[later].labels.end());
    }
    total = contract(total, terms[next], needed, sizes);
  }
  total = keep_only(total, [&](int label, int64_t) { return mentions(result, label); });
  Dims order;
  for (const int label : result)
    order.push_back(std::ranges::find(total.labels, label) - total.labels.begin());
  return permute(total.value, order);
}

Value matmul(Value a, Value b) {
  // Unlike einsum, a matmul does not broadcast the dim that it sums over.
  if (a.rank() == 0 || b.rank() == 0 || a.size(-1) != b.size(b.rank() == 1 ? 0 : -2)) {
    throw InputError("shapes {} and {} cannot be multiplied; their inner sizes must agree",
                     to_string(a.shape()), to_string(b.shape()));
  }
  if (a.rank() == 1) return einsum(b.rank() == 1 ? "k,k->" : "k,...kn->...n", {a, b});
  return einsum(b.rank() == 1 ? "...mk,k->...m" : "...mk,...kn->...mn", {a, b});
}

}  // namespace dtplan
