package apicache

import (
	"context"
	"errors"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// An informer cannot drop an index, so the first index of each name stays with the cluster.
// Another Standing may use the same name, perhaps for a different function. To keep repeated
// set-ups from piling up indexes, that Standing's lists apply its function as a filter.

// indexName is how a Standing's user knows an index.
type indexName struct {
	kind  Kind
	field string
}

// IndexField implements client.FieldIndexer.
func (s *Standing) IndexField(ctx context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	kind, err := s.options.KindOf(object)
	if err != nil {
		return err
	}
	index, name := Index{Kind: kind, Field: field, Extract: extract}, indexName{kind, field}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, own := s.filters[name]; own {
		return indexTakenError{index}
	}
	err = s.addIndex(ctx, index)
	if _, taken := errors.AsType[indexTakenError](err); taken {
		s.filters[name] = extract
		return nil
	}
	if err == nil {
		s.filters[name] = nil
	}
	return err
}

// List implements client.Reader.
func (s *Standing) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return s.listFrom(ctx, s.Cache, list, options)
}

// Client returns a client on s's informers whose lists know s's indexes.
func (s *Standing) Client(shared client.Client) client.Client { return standingClient{shared, s} }

type standingClient struct {
	client.Client
	standing *Standing
}

func (c standingClient) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	return c.standing.listFrom(ctx, c.Client, list, options)
}

func (s *Standing) listFrom(ctx context.Context, reader client.Reader, list client.ObjectList, options []client.ListOption) error {
	chosen := new(client.ListOptions).ApplyOptions(options)
	if chosen.FieldSelector == nil {
		return reader.List(ctx, list, options...)
	}
	kind, err := s.options.KindOf(list)
	if err != nil {
		return err
	}
	var filters []func(client.Object) bool
	var indexed []fields.Selector
	s.mu.Lock()
	for _, r := range chosen.FieldSelector.Requirements() {
		switch extract := s.filters[indexName{kind, r.Field}]; {
		case r.Operator == selection.NotEquals: // The reader says what is wrong with it.
			indexed = append(indexed, fields.OneTermNotEqualSelector(r.Field, r.Value))
		case extract == nil:
			indexed = append(indexed, fields.OneTermEqualSelector(r.Field, r.Value))
		default:
			filters = append(filters, func(o client.Object) bool { return slices.Contains(extract(o), r.Value) })
		}
	}
	s.mu.Unlock()
	if len(filters) == 0 {
		return reader.List(ctx, list, options...)
	}

	// Only the objects that pass are copied.
	candidates := *chosen
	candidates.FieldSelector, candidates.Limit, candidates.UnsafeDisableDeepCopy = nil, 0, new(true)
	if len(indexed) > 0 {
		candidates.FieldSelector = fields.AndSelectors(indexed...)
	}
	if err := reader.List(ctx, list, &candidates); err != nil {
		return err
	}
	return keepMatches(list, kind, filters, chosen.Limit)
}

// keepMatches leaves in a list copies of the objects that pass all filters. A limit of 0 is none.
func keepMatches(list client.ObjectList, kind Kind, filters []func(client.Object) bool, limit int64) error {
	var matches []runtime.Object
	err := meta.EachListItem(list, func(item runtime.Object) error {
		object, _ := item.(client.Object) // An informer holds nothing else.
		fails := func(passes func(client.Object) bool) bool { return !passes(object) }
		if (limit <= 0 || int64(len(matches)) < limit) && !slices.ContainsFunc(filters, fails) {
			match := object.DeepCopyObject()
			match.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind)
			matches = append(matches, match)
		}
		return nil
	})
	return errors.Join(err, meta.SetList(list, matches))
}
