package apicache

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// An index is the cluster's, and outlasts the Standing that added it, because an informer
// cannot drop one. Another Standing may use the same name, for the same function or for
// a different one. Its index then gets an alias, which only its own lists go by.

// indexName is how a Standing's user knows an index.
type indexName struct {
	kind  Kind
	field string
}

// aliases numbers the aliases.
var aliases atomic.Uint64

// IndexField implements client.FieldIndexer.
func (s *Standing) IndexField(ctx context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	kind, err := s.options.KindOf(object)
	if err != nil {
		return err
	}
	index := Index{Kind: kind, Field: field, Extract: extract}
	if _, own := s.indexNames.Load(indexName{kind, field}); own {
		return indexTakenError{index}
	}
	err = s.addIndex(ctx, index)
	if _, taken := errors.AsType[indexTakenError](err); taken {
		index.Field = fmt.Sprintf("%s#%d", field, aliases.Add(1))
		if err = s.addIndex(ctx, index); err == nil {
			context.AfterFunc(s.ctx, func() { s.dropIndex(index) })
		}
	}
	if err == nil {
		s.indexNames.Store(indexName{kind, field}, index.Field)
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
	chosen.FieldSelector, err = chosen.FieldSelector.Transform(func(field, value string) (string, string, error) {
		if alias, own := s.indexNames.Load(indexName{kind, field}); own {
			field, _ = alias.(string)
		}
		return field, value, nil
	})
	if err != nil {
		return err
	}
	return reader.List(ctx, list, chosen)
}
